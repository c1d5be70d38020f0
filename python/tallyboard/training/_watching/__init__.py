"""Drives a Monitor from what torch is seen to do, in place of a loop's own reports."""
