"""The ledger's tables, and the migrations from earlier formats."""

VERSION = 3
TOTALS = ("requests", "refused", "failed", "prompt_tokens", "cached_tokens", "completion_tokens", "cost_nano_usd")

# Only some requests have details.
_DETAILS = """
CREATE TABLE IF NOT EXISTS details (
    id TEXT PRIMARY KEY, conversation TEXT, turn INT, protected INT, slices INT, missed TEXT, never_started INT
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS prune_details AFTER DELETE ON requests BEGIN DELETE FROM details WHERE id = old.id; END;
"""
_DAYS = f"""
CREATE TABLE days (
    day TEXT, key TEXT, model TEXT, {", ".join(f"{name} INT" for name in TOTALS)}, tier TEXT, sla TEXT,
    PRIMARY KEY (day, key, model, tier, sla)
) WITHOUT ROWID;
"""
_FORMAT_3 = """
ALTER TABLE details ADD COLUMN client_request_id TEXT;
ALTER TABLE details ADD COLUMN ttft_target_s REAL;
ALTER TABLE details ADD COLUMN pace_target REAL;
CREATE INDEX by_client_request_id ON details (client_request_id) WHERE client_request_id IS NOT NULL;
"""
_CREATE = f"""
CREATE TABLE requests (
    id TEXT PRIMARY KEY, ended_at REAL, key TEXT, route TEXT, model TEXT, fell_back_from TEXT, replica TEXT, tier TEXT,
    outcome TEXT, code TEXT, prompt_tokens INT, cached_tokens INT, completion_tokens INT, estimated INT,
    cost_nano_usd INT, queue_s REAL, ttft_s REAL, ttft_estimated INT, duration_s REAL,
    reason TEXT, lost_replica TEXT, flex_because TEXT, choice TEXT, beside INT, predicted_ttft_s REAL,
    predicted_cached_tokens INT, trace_id TEXT, met_sla INT, batch TEXT
) WITHOUT ROWID;
{_DETAILS}
{_DAYS}
"""

# The totals of format 1 have no tier. The rows that have not been pruned give it, and the rest stays without one.
_FORMAT_2 = f"""
ALTER TABLE requests ADD COLUMN met_sla INT;
ALTER TABLE requests ADD COLUMN batch TEXT;
{_DETAILS}
CREATE TEMP TABLE whole AS SELECT * FROM days;
DROP TABLE days;
{_DAYS}
INSERT INTO days SELECT
    date(CAST(ended_at AS INT), 'unixepoch'), key, coalesce(model, ''), sum(outcome IN ('completed', 'abandoned')),
    sum(outcome NOT IN ('completed', 'abandoned', 'failed')), sum(outcome = 'failed'),
    {", ".join(f"sum({name})" for name in TOTALS[3:])}, tier, ''
FROM requests GROUP BY 1, 2, 3, tier;
DELETE FROM days WHERE (day, key, model) NOT IN (SELECT day, key, model FROM whole);
INSERT INTO days SELECT
    day, key, model, {", ".join(f"whole.{name} - coalesce(sum(days.{name}), 0)" for name in TOTALS)}, '', ''
FROM whole LEFT JOIN days USING (day, key, model) GROUP BY day, key, model;
DELETE FROM days WHERE {" AND ".join(f"{name} = 0" for name in TOTALS)};
DROP TABLE whole;
"""

# Only a pool migrates the file, because an older pool may still be writing it. A command reads it through these views.
READ_1 = """
CREATE TEMP VIEW days AS SELECT *, '' AS tier, '' AS sla FROM main.days;
CREATE TEMP VIEW requests AS SELECT *, NULL AS met_sla, NULL AS batch FROM main.requests;
"""


def migration(version: int) -> str:
    """Returns the script that brings a ledger of this format up to date. Format 0 is an empty database."""
    steps = [_CREATE, _FORMAT_2, ""][version] + _FORMAT_3
    return f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {VERSION}; COMMIT;"
