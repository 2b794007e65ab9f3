"""Contracts in the Open Data Contract Standard (ODCS), version 3."""
