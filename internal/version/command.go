package version

import (
	"os"
	"strings"
)

// Command returns what the user types to run the program called name: the name alone, or
// "gradtrace analyze" when it was started through the wheel's command.
func Command(name string) string {
	return strings.TrimSpace(os.Getenv("GRADTRACE_COMMAND") + " " + name)
}
