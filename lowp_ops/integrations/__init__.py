"""Support for other libraries. Each submodule imports the library that it is named after."""
