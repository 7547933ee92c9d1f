"""The default policy: its scoring, its shortlist for large pools and its slow start for new workers."""
