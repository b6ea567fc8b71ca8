"""Reading a traced program: what it looks up, and what works row by row."""
