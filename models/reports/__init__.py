"""Totals and listings for `status`, the metrics and the dashboard."""
