"""Small utilities that know nothing of boxes: errors, the I/O thread, retries, sizes and durations."""
