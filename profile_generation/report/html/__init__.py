"""report.html: one offline page. Charts are plotly figures, built as plain JSON."""
