"""The supervisor's decisions: which process to start, drain or kill. No I/O and no clock."""
