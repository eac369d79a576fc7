"""The calling conventions. Each declares a program's interface, and says where a call's tokens lie."""
