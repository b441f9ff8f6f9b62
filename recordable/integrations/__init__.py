"""Support for other libraries. Each module is named after the top-level package whose types it stores."""
