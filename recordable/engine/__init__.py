"""From objects to records and back. The engine knows no type; the codecs do."""
