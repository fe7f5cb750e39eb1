"""What every suite is written with: rows, interleaved timing, processes and their memory."""
