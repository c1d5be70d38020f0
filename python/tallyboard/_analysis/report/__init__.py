"""A report: one HTML file with a log's findings, curves and layers.

Python chooses, thins and packs the data. The scripts in `assets/` give it to plotly.js.
"""
