"""The Diff workspace: two models compared, and the repairs of one."""
