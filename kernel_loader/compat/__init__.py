"""The interfaces of other kernel libraries, served by the loader."""
