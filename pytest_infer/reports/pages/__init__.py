"""The HTML, PDF and Markdown reports, which all render one `Document`."""
