"""Everything that crosses a process boundary, and the vocabulary that both sides share."""
