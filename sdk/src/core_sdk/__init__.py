"""The `sdk` command, the front ends, the portable schedules, and what back ends share."""
