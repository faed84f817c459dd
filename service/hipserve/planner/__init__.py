"""Turns a graph into a plan for a target, with no device at hand."""

from hipserve.planner.draft import Draft, draft
from hipserve.planner.options import Options, normalize, plan_id
from hipserve.planner.plan import Plan
from hipserve.planner.query import describe_engine, query

__all__ = ["Draft", "Options", "Plan", "describe_engine", "draft", "normalize", "plan_id", "query"]
