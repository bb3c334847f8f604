// Package types has the WIT's option, result and tuple, under the names that the generated bindings use.
package types

const (
	OptionNone uint8 = iota
	OptionSome
)

const (
	ResultOk uint8 = iota
	ResultErr
)

type Unit struct{}

type Tuple2[T0, T1 any] struct {
	F0 T0
	F1 T1
}

// The zero Option is none.
type Option[T any] struct {
	tag   uint8
	value T
}

func None[T any]() Option[T]        { return Option[T]{} }
func Some[T any](value T) Option[T] { return Option[T]{OptionSome, value} }

func (o Option[T]) Tag() uint8 { return o.tag }

// Get returns the value, and whether there is one.
func (o Option[T]) Get() (T, bool) { return o.value, o.tag == OptionSome }

// Some returns the value, which is the zero value if there is none.
func (o Option[T]) Some() T { return o.value }

// SomeOr returns the value, or otherwise if there is none.
func (o Option[T]) SomeOr(otherwise T) T {
	if value, ok := o.Get(); ok {
		return value
	}
	return otherwise
}

type Result[T, E any] struct {
	tag uint8
	ok  T
	err E
}

func Ok[T, E any](ok T) Result[T, E]   { return Result[T, E]{tag: ResultOk, ok: ok} }
func Err[T, E any](err E) Result[T, E] { return Result[T, E]{tag: ResultErr, err: err} }

func (r Result[T, E]) Tag() uint8 { return r.tag }
func (r Result[T, E]) Ok() T      { return r.ok }
func (r Result[T, E]) Err() E     { return r.err }
