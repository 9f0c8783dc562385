"""Values as static HTML: no script and no style sheet, and no colour that assumes a theme."""
