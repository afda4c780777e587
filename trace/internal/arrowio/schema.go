package arrowio

import "errors"

// Schema is what a stream's first message says.
type Schema struct {
	Fields   []Field
	Metadata map[string]string
}

// Type is the part of Arrow's type system that this package can decode.
type Type int

// The types.
const (
	Other Type = iota
	Integer
	String
)

// Field describes a column.
type Field struct {
	Name       string
	Type       Type
	Width      int   // bytes of an Integer, or of a String's offsets
	IndexWidth int   // bytes of an index, if the values are in a dictionary
	Dictionary int64 // that dictionary's id
}

// Numbers from Arrow's Schema.fbs.
const (
	schemaEndianness, schemaFields, schemaMetadata                 = 0, 1, 2
	fieldName, fieldTypeTag, fieldType, fieldDictionary            = 0, 2, 3, 4
	encodingID, encodingIndexType, intBits, entryKey, entryValue   = 0, 1, 0, 0, 1
	tagInt, tagUtf8, tagLargeUtf8, littleEndian, defaultIndexWidth = 2, 5, 20, 0, 4
)

func parseSchema(header table) (schema *Schema, err error) {
	defer guard(&err)
	if header.int16(schemaEndianness) != littleEndian {
		return nil, errors.New("its numbers are big-endian")
	}
	schema = &Schema{Metadata: map[string]string{}}
	for _, entry := range header.children(schemaMetadata) {
		schema.Metadata[entry.name(entryKey)] = entry.name(entryValue)
	}
	for _, field := range header.children(schemaFields) {
		schema.Fields = append(schema.Fields, parseField(field))
	}
	return schema, nil
}

func parseField(t table) Field {
	field := Field{Name: t.name(fieldName)}
	switch t.uint8(fieldTypeTag) {
	case tagInt:
		integer, _ := t.child(fieldType)
		field.Type, field.Width = Integer, int(integer.int32(intBits)/8)
	case tagUtf8:
		field.Type, field.Width = String, 4
	case tagLargeUtf8:
		field.Type, field.Width = String, 8
	}
	if encoding, present := t.child(fieldDictionary); present {
		field.Dictionary, field.IndexWidth = encoding.int64(encodingID), defaultIndexWidth
		if index, present := encoding.child(encodingIndexType); present {
			field.IndexWidth = int(index.int32(intBits) / 8)
		}
		if w := field.IndexWidth; w != 1 && w != 2 && w != 4 && w != 8 {
			field.Type = Other
		}
	}
	return field
}
