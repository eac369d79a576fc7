"""The Ops: what each recognised piece computes and keeps. Definitions only."""
