"""sandlot's folder on the host, `SANDLOT_HOME`: records of boxes and snapshots, and their locks."""
