"""The report: `facts` gathers it, and `text` lays it out."""
