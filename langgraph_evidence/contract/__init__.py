"""Contracts: a graph's edges and gates as data, checked before anything runs and afterwards."""

from langgraph_evidence.contract.check import assert_contract
from langgraph_evidence.history.contract import Contract

__all__ = ["Contract", "assert_contract"]
