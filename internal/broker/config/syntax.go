package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
)

const (
	maxSize       = 256 << 10
	maxNesting    = 16
	maxTokens     = 40_000
	maxKeySize    = 256
	maxValues     = 100_000 // with aliases expanded
	maxValueSize  = 8 << 10
	maxNameLength = 64
)

// parseYAML returns the one document in text, or nil after reporting why not.
func parseYAML(text string, report *report) ast.Node {
	if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
		report.add(1, "this is not UTF-8 text; save the file as UTF-8")
		return nil
	}
	// The lexer counts a line twice where CRLF ends a comment.
	tokens := lexer.Tokenize(strings.ReplaceAll(text, "\r\n", "\n"))
	if line, limit := pastLimits(tokens); line > 0 {
		report.add(line, "%s", limit)
		return nil
	}
	if line := secondDocument(tokens); line > 0 {
		report.add(line, "a second YAML document starts here; remove the --- and keep all environments in one")
		return nil
	}
	file, err := parser.Parse(tokens, 0, parser.AllowDuplicateMapKey())
	if err != nil {
		line, cause := describeSyntax(err)
		report.add(line, "not valid YAML: %s; check the indentation, and put quotes around a value with special characters", cause)
		return nil
	}
	for _, doc := range file.Docs {
		if doc.Body != nil && doc.Body.Type() != ast.DirectiveType {
			return doc.Body
		}
	}
	report.add(1, "the file is empty; it needs `environments`")
	return nil
}

// secondDocument returns the line on which one starts, or 0. The parser drops some without a word.
func secondDocument(tokens token.Tokens) int {
	var started, ended bool
	for _, t := range tokens {
		switch {
		case t.Type == token.DocumentHeaderType || t.Type == token.DocumentEndType:
			ended = started
		case t.Type == token.CommentType:
		case ended:
			return t.Position.Line
		case t.Type == token.MappingValueType:
			started = true
		}
	}
	return 0
}

// pastLimits returns the first line that passes a limit, and which, or 0. The
// parser's memory grows with the length of each value's path, and its time faster than the file.
func pastLimits(tokens token.Tokens) (line int, limit string) {
	if len(tokens) > maxTokens {
		return tokens[maxTokens].Position.Line, fmt.Sprintf("the file has more than %d keys, values and punctuation marks; split it", maxTokens)
	}
	var indents []int
	var previous *token.Token
	brackets := 0
	enter := func(t *token.Token) {
		if brackets == 0 {
			outer, _ := slices.BinarySearch(indents, t.Position.Column)
			indents = append(indents[:outer], t.Position.Column)
		}
	}
	for _, t := range tokens {
		switch t.Type {
		case token.CommentType:
			continue
		case token.SequenceStartType, token.MappingStartType:
			brackets++
		case token.SequenceEndType, token.MappingEndType:
			brackets = max(brackets-1, 0)
		case token.SequenceEntryType, token.MappingKeyType:
			enter(t)
		case token.MappingValueType:
			key := cmp.Or(previous, t)
			enter(key)
			if len(key.Value) > maxKeySize {
				return t.Position.Line, fmt.Sprintf("this key is longer than %d bytes", maxKeySize)
			}
		}
		if len(indents)+brackets > maxNesting {
			return t.Position.Line, fmt.Sprintf("nested too deeply: the limit is %d levels", maxNesting)
		}
		previous = t
	}
	return 0, ""
}

// describeSyntax keeps the parser's own words and drops whatever it quotes from the file.
func describeSyntax(err error) (line int, cause string) {
	syntax, ok := errors.AsType[yaml.Error](err)
	if !ok || syntax.GetToken() == nil {
		return 1, "it cannot be parsed"
	}
	cause = syntax.GetMessage()
	if start, end := strings.Index(cause, `"`), strings.LastIndex(cause, `"`); start < end {
		cause = cause[:start] + "(not shown)" + cause[end+1:]
	}
	return syntax.GetToken().Position.Line, cause
}

func lineOf(node ast.Node) int {
	if t := node.GetToken(); t != nil {
		return t.Position.Line
	}
	return 1
}

// scalarText returns a scalar as it was typed, so that 010 and 1.10 stay themselves.
func scalarText(node ast.Node) (string, bool) {
	switch node := node.(type) {
	case *ast.StringNode:
		return node.Value, true
	case *ast.LiteralNode:
		return strings.TrimRight(node.Value.Value, "\n"), true
	case *ast.IntegerNode, *ast.FloatNode, *ast.BoolNode, *ast.InfinityNode, *ast.NanNode:
		return node.GetToken().Value, true
	}
	return "", false
}
