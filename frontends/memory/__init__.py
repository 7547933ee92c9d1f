"""What bounds a frontend's memory, and keeps the work on a large body off its event loop."""
