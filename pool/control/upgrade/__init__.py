"""`pool upgrade`: the process of `pool up` executes the installed version, and that version takes over its children.

The process keeps its id, so systemd, the terminal and every child still have the same parent. upgrader.py has the
steps, and handover.py has what the old version tells the new.
"""
