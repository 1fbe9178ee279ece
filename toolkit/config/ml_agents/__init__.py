"""Trainer files of ML-Agents, read as ML-Agents reads them and translated into configs."""
