"""The version, which exports and pickles are tied to. CMakeLists.txt reads it too."""

__version__ = "0.5.0"
