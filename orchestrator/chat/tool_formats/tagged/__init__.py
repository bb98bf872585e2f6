"""The formats that a `Syntax` describes. They share one parser and one frame for grammars."""
