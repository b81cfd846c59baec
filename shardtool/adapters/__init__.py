"""Bridges to training frameworks. Each imports its framework, so none is imported until it is used."""
