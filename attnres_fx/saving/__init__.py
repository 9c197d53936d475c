"""Write rewritten models to disk, and read them back."""
