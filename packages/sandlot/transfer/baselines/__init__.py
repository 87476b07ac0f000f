"""What the host and the box last agreed on for each push, in memory and on disk."""
