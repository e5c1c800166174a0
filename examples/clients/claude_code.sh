#!/bin/sh
# Claude Code asks for Anthropic's models by name, so give one of the pool's models the alias "claude-*".
export ANTHROPIC_BASE_URL="$POOL_URL" ANTHROPIC_API_KEY="$POOL_KEY" CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
exec claude --print "Read the file notes.txt" </dev/null
