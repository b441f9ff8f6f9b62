"""One module per family of types. Importing a module adds its codecs to the table."""
