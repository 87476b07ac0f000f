"""What users hold: boxes, their files, processes and snapshots. `sandlot` exports these."""
