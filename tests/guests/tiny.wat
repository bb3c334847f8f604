;; The least that is a policy. The tests fill in the worker that it chooses, and a number that it ignores.
(component
  (import "pointsman:routing/host@1.0.0" (instance $host
    (export "request" (type (sub resource)))
    (export "workers" (type (sub resource)))))
  (alias export $host "request" (type $request))
  (alias export $host "workers" (type $workers))
  (core func $drop-request (canon resource.drop $request))
  (core func $drop-workers (canon resource.drop $workers))

  (core module $code
    (import "" "drop-request" (func $drop-request (param i32)))
    (import "" "drop-workers" (func $drop-workers (param i32)))
    (memory (export "memory") 1)
    ;; Zeroed memory reads as `ok`, and as `ok(route({index: 0, branch: ""}))`.
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024))
    (func (export "configure") (param i32 i32) (result i32) (drop (i32.const MARK)) (i32.const 0))
    (func (export "select") (param i32 i32) (result i32)
      (call $drop-request (local.get 0))
      (call $drop-workers (local.get 1))
      (i32.store (i32.const 16) (i32.const INDEX))
      (i32.const 0)))
  (core instance $core (instantiate $code (with "" (instance
    (export "drop-request" (func $drop-request))
    (export "drop-workers" (func $drop-workers))))))
  (alias core export $core "memory" (core memory $memory))
  (alias core export $core "realloc" (core func $realloc))

  (type $choice (record (field "index" u32) (field "branch" string)))
  (type $refusal (record (field "status" u16) (field "message" string) (field "retry-after-ms" (option f64))))
  (type $decision (variant (case "route" $choice) (case "hold" f64) (case "reject" $refusal) (case "skip")))
  (func $configure (param "settings" string) (result (result (error string)))
    (canon lift (core func $core "configure") (memory $memory) (realloc $realloc)))
  (func $select (param "request" (borrow $request)) (param "workers" (borrow $workers))
    (result (result $decision (error string)))
    (canon lift (core func $core "select") (memory $memory)))
  (instance $policy
    (export "choice" (type $choice))
    (export "refusal" (type $refusal))
    (export "decision" (type $decision))
    (export "configure" (func $configure))
    (export "select" (func $select)))
  (export "pointsman:routing/policy@1.0.0" (instance $policy)))
