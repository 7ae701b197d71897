"""Formulas: from text and a frame to the columns of a regression, and again for new rows.

formulaic supplies the contrasts, the polynomials and the splines. It never evaluates an expression:
`expression.py` does, without running code.
"""
