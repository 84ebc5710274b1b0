"""IR as text: files, the lexer, the parser and the printer. `dialects.parsing` is the way in."""
