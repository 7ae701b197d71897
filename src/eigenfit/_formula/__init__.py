"""Formulas: from text and a frame to the columns of a regression, and again for new rows.

formulaic parses the terms, and supplies the contrasts, the splines and the choice of which factors
are coded in full. It never evaluates an expression: `expression.py` does, without running code.
"""
