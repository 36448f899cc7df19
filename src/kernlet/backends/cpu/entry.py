"""LLVM text for a function that Python calls directly, with NumPy arrays.

Checking arguments and allocating results in Python takes several microseconds, which is more than NumPy
needs for a whole small operation. This does both in a tenth of one, and gives None for whatever it does not
recognise. `runner.py` builds the record that it reads.
"""

from __future__ import annotations

from kernlet.backends.cpu import layout as at
from kernlet.backends.cpu.scheduler import field
from kernlet.backends.cpu.system import C_CONVENTION

ENTRIES = ("call",)

_CONTIGUOUS, _WRITEABLE = 0x1, 0x400  # NumPy's flags


def source() -> str:
    return f"""
define internal ptr @operand(ptr %record, i64 %position) #0 {{
  %first = getelementptr i8, ptr %record, i64 {at.OPERANDS}
  %operand = getelementptr [{at.OPERAND_BYTES} x i8], ptr %first, i64 %position
  ret ptr %operand
}}

define internal i1 @fits(ptr %record, ptr %operand, ptr %array, i32 %needed) #0 {{
entry:
  {field("array_type", "ptr", "record", at.ARRAY_TYPE)}
  {field("type", "ptr", "array", at.OBJECT_TYPE)}
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %header, label %no
header:
  {field("dtype", "ptr", "array", at.ARRAY_DTYPE)}
  {field("rank", "i32", "array", at.ARRAY_RANK)}
  {field("flags", "i32", "array", at.ARRAY_FLAGS)}
  {field("shape", "ptr", "array", at.ARRAY_SHAPE)}
  {field("wanted_dtype", "ptr", "operand", at.DTYPE)}
  {field("wanted_rank", "i32", "operand", at.RANK)}
  %wanted_shape = getelementptr i8, ptr %operand, i64 {at.SHAPE}
  ; Not by address: an array that came through pickle has a dtype of its own.
  {field("kind", "i64", "dtype", at.DTYPE_KIND)}
  {field("wanted_kind", "i64", "wanted_dtype", at.DTYPE_KIND)}
  %same_dtype = icmp eq i64 %kind, %wanted_kind
  %same_rank = icmp eq i32 %rank, %wanted_rank
  %present = and i32 %flags, %needed
  %usable = icmp eq i32 %present, %needed
  %same = and i1 %same_dtype, %same_rank
  %fine = and i1 %same, %usable
  br i1 %fine, label %next, label %no
next:
  %axis = phi i32 [0, %header], [%following, %compare]
  %more = icmp slt i32 %axis, %rank
  br i1 %more, label %compare, label %yes
compare:
  {_item("size", "i64", "shape", "i32 %axis")}
  {_item("wanted_size", "i64", "wanted_shape", "i32 %axis")}
  %following = add i32 %axis, 1
  %same_size = icmp eq i64 %size, %wanted_size
  br i1 %same_size, label %next, label %no
yes:
  ret i1 1
no:
  ret i1 0
}}

; Whether an output overlaps an earlier operand, other than one that it may replace in place.
define internal i1 @clashes(ptr %record, ptr %data, i64 %position) #0 {{
entry:
  %operand = call ptr @operand(ptr %record, i64 %position)
  {field("length", "i64", "operand", at.NBYTES)}
  {field("in_place", "i64", "operand", at.IN_PLACE)}
  {_item("start", "i64", "data", "i64 %position")}
  %end = add i64 %start, %length
  br label %next
next:
  %other = phi i64 [0, %entry], [%following, %compare]
  %allowed = phi i64 [%in_place, %entry], [%later, %compare]
  %more = icmp ult i64 %other, %position
  br i1 %more, label %compare, label %no
compare:
  %earlier = call ptr @operand(ptr %record, i64 %other)
  {field("other_length", "i64", "earlier", at.NBYTES)}
  {_item("other_start", "i64", "data", "i64 %other")}
  %other_end = add i64 %other_start, %other_length
  %before = icmp ule i64 %other_end, %start
  %after = icmp uge i64 %other_start, %end
  %apart = or i1 %before, %after
  %same = icmp eq i64 %other_start, %start
  %may = trunc i64 %allowed to i1
  %replaces = and i1 %same, %may
  %fine = or i1 %apart, %replaces
  %following = add i64 %other, 1
  %later = lshr i64 %allowed, 1
  br i1 %fine, label %next, label %yes
yes:
  ret i1 1
no:
  ret i1 0
}}

; The arguments are the arena, the inputs, and perhaps the outputs. It gives the output, or a tuple of them.
define {C_CONVENTION} ptr @call(ptr %self, ptr %arguments, i64 %given) #0 {{
entry:
  {field("array", "ptr", "self", at.TUPLE_ITEMS)}
  {field("record", "ptr", "array", at.ARRAY_DATA)}
  {field("inputs", "i64", "record", at.INPUTS)}
  {field("count", "i64", "record", at.COUNT)}
  {field("increment", "ptr", "record", at.INCREMENT)}
  %slot_count = add i64 %count, 2
  %slots = alloca ptr, i64 %slot_count
  %data = getelementptr ptr, ptr %slots, i64 2
  %arrays = getelementptr ptr, ptr %arguments, i64 1
  %passed = sub i64 %given, 1
  %without_outputs = icmp eq i64 %passed, %inputs
  %with_outputs = icmp eq i64 %passed, %count
  %right_count = or i1 %without_outputs, %with_outputs
  br i1 %right_count, label %next_check, label %decline
next_check:
  %position = phi i64 [0, %entry], [%following, %note], [%following, %check_overlap]
  %unchecked = icmp ult i64 %position, %passed
  br i1 %unchecked, label %check, label %checked
check:
  {_item("argument", "ptr", "arrays", "i64 %position")}
  %operand = call ptr @operand(ptr %record, i64 %position)
  %is_input = icmp ult i64 %position, %inputs
  %needed = select i1 %is_input, i32 {_CONTIGUOUS}, i32 {_CONTIGUOUS | _WRITEABLE}
  %fits = call i1 @fits(ptr %record, ptr %operand, ptr %argument, i32 %needed)
  %following = add i64 %position, 1
  br i1 %fits, label %note, label %decline
note:
  {field("address", "ptr", "argument", at.ARRAY_DATA)}
  %slot = getelementptr ptr, ptr %data, i64 %position
  store ptr %address, ptr %slot
  br i1 %is_input, label %next_check, label %check_overlap
check_overlap:
  %clashes = call i1 @clashes(ptr %record, ptr %data, i64 %position)
  br i1 %clashes, label %decline, label %next_check
checked:
  %outputs = sub i64 %count, %inputs
  %is_single = icmp eq i64 %outputs, 1
  br i1 %is_single, label %next_output, label %make_tuple
make_tuple:
  {field("new_tuple", "ptr", "record", at.NEW_TUPLE)}
  %tuple = call {C_CONVENTION} ptr %new_tuple(i64 %outputs)
  %no_tuple = icmp eq ptr %tuple, null
  br i1 %no_tuple, label %fail, label %next_output
next_output:
  %output = phi i64 [%inputs, %checked], [%inputs, %make_tuple], [%later, %keep], [%later, %insert]
  %result = phi ptr [null, %checked], [%tuple, %make_tuple], [%made, %keep], [%result, %insert]
  %missing = icmp ult i64 %output, %count
  br i1 %missing, label %obtain, label %run
obtain:
  br i1 %with_outputs, label %reuse, label %allocate
reuse:
  {_item("out", "ptr", "arrays", "i64 %output")}
  call {C_CONVENTION} void %increment(ptr %out)
  br label %keep
allocate:
  %described = call ptr @operand(ptr %record, i64 %output)
  {field("dtype", "ptr", "described", at.DTYPE)}
  {field("rank", "i32", "described", at.RANK)}
  %shape = getelementptr i8, ptr %described, i64 {at.SHAPE}
  {field("array_type", "ptr", "record", at.ARRAY_TYPE)}
  {field("new_array", "ptr", "record", at.NEW_ARRAY)}
  call {C_CONVENTION} void %increment(ptr %dtype)  ; the array takes this reference
  %new = call {C_CONVENTION} ptr %new_array(
    ptr %array_type, ptr %dtype, i32 %rank, ptr %shape, ptr null, ptr null, i32 0, ptr null)
  %no_array = icmp eq ptr %new, null
  br i1 %no_array, label %undo, label %keep
keep:
  %made = phi ptr [%out, %reuse], [%new, %allocate]
  {field("made_data", "ptr", "made", at.ARRAY_DATA)}
  %output_slot = getelementptr ptr, ptr %data, i64 %output
  store ptr %made_data, ptr %output_slot
  %later = add i64 %output, 1
  br i1 %is_single, label %next_output, label %insert
insert:
  %items = getelementptr i8, ptr %result, i64 {at.TUPLE_ITEMS}
  %number = sub i64 %output, %inputs
  %item = getelementptr ptr, ptr %items, i64 %number
  store ptr %made, ptr %item
  br label %next_output
run:
  {field("constants", "ptr", "record", at.CONSTANTS)}
  %arena = load ptr, ptr %arguments
  {field("arena_data", "ptr", "arena", at.ARRAY_DATA)}
  %arena_slot = getelementptr ptr, ptr %slots, i64 1
  store ptr %constants, ptr %slots
  store ptr %arena_data, ptr %arena_slot
  {field("table", "ptr", "record", at.TABLE)}
  {field("release", "ptr", "record", at.RELEASE_GIL)}
  %is_brief = icmp eq ptr %release, null
  br i1 %is_brief, label %hold, label %let_go
hold:
  call void @run_launches(ptr %table, ptr %slots)
  ret ptr %result
let_go:
  {field("restore", "ptr", "record", at.RESTORE_GIL)}
  %state = call {C_CONVENTION} ptr %release()
  call void @run_launches(ptr %table, ptr %slots)
  call {C_CONVENTION} void %restore(ptr %state)
  ret ptr %result
undo:
  {field("decrement", "ptr", "record", at.DECREMENT)}
  call {C_CONVENTION} void %decrement(ptr %result)
  br label %fail
fail:
  ret ptr null
decline:
  {field("none", "ptr", "record", at.NONE)}
  call {C_CONVENTION} void %increment(ptr %none)
  ret ptr %none
}}
"""


def _item(name: str, kind: str, array: str, index: str) -> str:
    return (
        f"%{name}_at = getelementptr {kind}, ptr %{array}, {index}\n  %{name} = load {kind}, ptr %{name}_at"
    )
