//! Branches, loops, calls and scopes, and that compiling keeps each register's value through them.

use crate::harness::{Random, probe};
use vgpu::FaultKind;

#[test]
fn each_lane_loops_as_often_as_it_needs() {
    let body = "add.u32 %r0, %g, 1; mov.u32 %r1, 0;
        NEXT: setp.eq.u32 %p0, %r0, 1; @%p0 bra DONE;
        add.u32 %r1, %r1, 1; and.b32 %r2, %r0, 1; setp.eq.u32 %p0, %r2, 0; @!%p0 bra ODD;
        shr.u32 %r0, %r0, 1; bra NEXT;
        ODD: mad.lo.u32 %r0, %r0, 3, 1; bra NEXT;
        DONE: st.global.b32 [%to], %r1;";
    let next = |&n: &u32| (n != 1).then_some(if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
    probe(body).grid(2, 45).gives(|thread| std::iter::successors(Some(thread + 1), next).count() as u32 - 1);
}

#[test]
fn lanes_part_at_a_branch_and_meet_after_it() {
    let body = "setp.lt.u32 %p0, %t, 8; @%p0 bra ELSE; activemask.b32 %r0; bra JOIN;
        ELSE: activemask.b32 %r0;
        JOIN: mov.u32 %r2, %t;
        LOOP: sub.s32 %r2, %r2, 3; setp.gt.s32 %p0, %r2, 0; @%p0 bra LOOP;
        activemask.b32 %r1; st.global.v2.b32 [%to], {%r0, %r1};";
    probe(body).words(2).gives(|word| [if word / 2 < 8 { 0xff } else { !0xff }, !0][word as usize % 2]);
}

#[test]
fn calls_pass_arguments_and_return_early_and_exit_ends_the_thread() {
    let top = ".func (.param .b32 y) twice(.param .b32 x) {
            .reg .b32 %r<2>; .reg .pred %p; ld.param.b32 %r0, [x]; st.param.b32 [y], 1000;
            setp.eq.u32 %p, %r0, 3; @%p ret; setp.eq.u32 %p, %r0, 10; @%p exit;
            add.u32 %r1, %r0, %r0; st.param.b32 [y], %r1; ret;
        }";
    let call = |guard| {
        format!(
            "{{ .param .b32 a; .param .b32 b; st.param.b32 [a], %r0; {guard} call (b), twice, (a);
            ld.param.b32 %r1, [b]; {guard} mov.b32 %r0, %r1; }}"
        )
    };
    let body =
        format!("mov.u32 %r0, %t; setp.lt.u32 %p0, %t, 20; {} {} st.global.b32 [%to], %r0;", call(""), call("@%p0"));
    probe(body).top(top).gives(|lane| match lane {
        3 => 2000,
        5 | 10 => 0,
        ..20 => 4 * lane,
        _ => 2 * lane,
    });
}

#[test]
fn an_inner_scope_has_its_own_registers_and_labels() {
    let inner = "{ .reg .b32 %r0; mov.u32 %r0, 5; bra SKIP; mov.u32 %r0, 50; SKIP: add.u32 %r1, %r1, %r0; }";
    probe(format!("mov.u32 %r0, %t; mov.u32 %r1, 0; {inner} {inner} add.u32 %r0, %r0, %r1; st.global.b32 [%to], %r0;"))
        .gives(|lane| lane + 10);
}

#[test]
fn each_thread_indexes_its_own_local_array() {
    let body = ".local .align 4 .b8 array[32]; mov.u64 %d0, array; mov.u32 %r0, 0;
        FILL: mad.wide.u32 %d1, %r0, 4, %d0; mad.lo.u32 %r1, %g, 10, %r0; st.local.b32 [%d1], %r1;
        add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 8; @%p0 bra FILL;
        bar.sync 0; and.b32 %r0, %t, 7; mad.wide.u32 %d1, %r0, 4, %d0;
        ld.local.b32 %r0, [%d1]; st.global.b32 [%to], %r0;";
    probe(body).grid(2, 64).always_gives(|thread| 10 * thread + thread % 8);
}

#[test]
fn a_trap_or_a_failed_assertion_in_one_lane_ends_the_launch() {
    for (stop, message) in [("trap", "`probe` traps"), ("call __assertfail", "`probe` fails an assertion")] {
        let stopping =
            |lane| probe(format!("setp.eq.u32 %p0, %t, {lane}; @%p0 {stop};")).top(".extern .func __assertfail();");
        assert_eq!(stopping(31).fault(FaultKind::Error).message, message);
        assert!(stopping(32).outcome().is_ok());
    }
}

#[test]
fn an_endless_loop_runs_out_of_budget() {
    for body in ["LOOP: bra LOOP;", "LOOP: ld.volatile.global.u32 %r0, [%in]; bar.sync 0; bra LOOP;"] {
        let fault = probe(format!(".loc 1 7 0\n{body}")).fault(FaultKind::Hang);
        assert_eq!(fault.message, "`probe` does not end within its budget of instructions");
        assert_eq!(fault.source.as_deref(), Some("probe.py:7"));
    }
}

enum Statement {
    Move(usize, usize),
    Constant(usize, u32),
    /// `to = 3 * a + b`
    Mix(usize, usize, usize),
    /// Under a guard if it is one plain statement, and otherwise behind a branch. The condition is a register's bit 2.
    IfSet(usize, Vec<Statement>),
    /// It runs from one to four times, as the thread's number says.
    Repeat(Vec<Statement>),
}

const REGISTERS: usize = 8;

fn statements(random: &mut Random, depth: u32) -> Vec<Statement> {
    let statement = |random: &mut Random| {
        let [to, a, b] = [(); 3].map(|()| random.below(REGISTERS as u64) as usize);
        match random.below(if depth == 0 { 5 } else { 8 }) {
            0 | 1 => Statement::Move(to, a),
            2 => Statement::Constant(to, random.bits() as u32),
            3 | 4 => Statement::Mix(to, a, b),
            5 | 6 => Statement::IfSet(a, statements(random, depth - 1)),
            _ => Statement::Repeat(statements(random, depth - 1)),
        }
    };
    (0..1 + random.below(2 + 3 * u64::from(depth))).map(|_| statement(random)).collect()
}

fn written(statements: &[Statement]) -> String {
    let test = |register: &usize| format!("and.b32 %r9, %r{register}, 4; setp.ne.u32 %p0, %r9, 0;");
    let one = |statement: &Statement| match statement {
        Statement::Move(to, from) => format!("mov.b32 %r{to}, %r{from};\n"),
        Statement::Constant(to, value) => format!("mov.b32 %r{to}, {value};\n"),
        Statement::Mix(to, a, b) => format!("mad.lo.u32 %r{to}, %r{a}, 3, %r{b};\n"),
        Statement::IfSet(register, inner) => match inner[..] {
            [Statement::Move(..) | Statement::Constant(..) | Statement::Mix(..)] => {
                format!("{} @%p0 {}", test(register), written(inner))
            }
            _ => format!("{{ {} @!%p0 bra END; {} END: }}", test(register), written(inner)),
        },
        Statement::Repeat(inner) => format!(
            "{{ .reg .b32 %left; and.b32 %left, %t, 3; TOP: {}
            sub.s32 %left, %left, 1; setp.ge.s32 %p0, %left, 0; @%p0 bra TOP; }}",
            written(inner)
        ),
    };
    statements.iter().map(one).collect()
}

fn interpret(statements: &[Statement], thread: u32, registers: &mut [u32]) {
    for statement in statements {
        match *statement {
            Statement::Move(to, from) => registers[to] = registers[from],
            Statement::Constant(to, value) => registers[to] = value,
            Statement::Mix(to, a, b) => registers[to] = registers[a].wrapping_mul(3).wrapping_add(registers[b]),
            Statement::IfSet(register, ref inner) if registers[register] & 4 != 0 => {
                interpret(inner, thread, registers)
            }
            Statement::IfSet(..) => {}
            Statement::Repeat(ref inner) => (0..=thread % 4).for_each(|_| interpret(inner, thread, registers)),
        }
    }
}

/// The compiler drops moves and shares rows among registers, which only programs like these put to the test.
#[test]
fn random_programs_give_what_a_scalar_interpreter_does() {
    let mut random = Random(1);
    let each_register = |line: fn(usize) -> String| (0..REGISTERS).map(line).collect::<String>();
    let loads = each_register(|at| format!("ld.global.b32 %r{at}, [%from+{}];", 4 * at));
    let stores = each_register(|at| format!("st.global.b32 [%to+{}], %r{at};", 4 * at));
    for _ in 0..150 {
        let (program, mut values) = (statements(&mut random, 3), random.words(32 * REGISTERS));
        let probe = probe(format!("{loads} {} {stores}", written(&program))).words(REGISTERS).input(values.clone());
        (0..).zip(values.chunks_mut(REGISTERS)).for_each(|(thread, registers)| interpret(&program, thread, registers));
        probe.gives(|word| values[word as usize]);
    }
}
