"""An evaluation as tables and as a page. `tables` is light enough for `--help` to import."""
