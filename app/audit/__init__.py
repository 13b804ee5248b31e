"""Checkpoints, proofs and verification of a ledger."""
