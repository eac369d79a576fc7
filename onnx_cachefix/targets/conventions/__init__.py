"""Declare a program's interface, and say where a call's tokens lie."""
