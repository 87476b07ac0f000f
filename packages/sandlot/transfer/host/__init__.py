"""Reading and writing the user's folder safely, and backing it up for undo."""
