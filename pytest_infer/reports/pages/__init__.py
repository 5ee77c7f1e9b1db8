"""Reports to pass on: HTML, PDF and Markdown, built from one document."""
