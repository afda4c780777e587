package torch

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var (
	nodePattern  = regexp.MustCompile(`^struct (?:TORCH_API )?(\w+) : public \w+ \{`)
	fieldPattern = regexp.MustCompile(`^\s+(?:SavedVariable|std::vector<SavedVariable>) (\w+)_;`)
)

// savedFields turns PyTorch's generated Functions.h into saved_fields.inc: a line for each
// variable that a node saves, under the name that Python gives it after "_saved_".
func savedFields(functionsHeader string) (string, error) {
	var table strings.Builder
	node := ""
	for line := range strings.Lines(functionsHeader) {
		if match := nodePattern.FindStringSubmatch(line); match != nil {
			node = match[1]
		} else if match := fieldPattern.FindStringSubmatch(line); match != nil && node != "" {
			fmt.Fprintf(&table, "SAVED(%s, %s, %[2]s_)\n", node, match[1])
		}
	}
	if table.Len() == 0 {
		return "", errors.New("it lists no saved variables")
	}
	return table.String(), nil
}
