"""CSV, terminal, Markdown, HTML and timeline views of a run."""
