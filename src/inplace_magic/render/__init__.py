"""Reports to text and HTML. The only package that imports rich."""
