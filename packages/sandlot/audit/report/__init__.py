"""Reading an audit log back: as a timeline, a summary, or an HTML page."""
