"""An import-linter contract that holds for every package, including those added later."""

from importlinter import Contract, ContractCheck, output


class EnteredThroughInit(Contract):
    """A module may import its siblings and those of its parents, but nothing from inside one of them."""

    def check(self, graph, verbose):
        violations = []
        for importer in sorted(graph.modules):
            for imported in sorted(graph.find_modules_directly_imported_by(importer)):
                package = imported.rpartition(".")[0]
                if package and not f"{importer}.".startswith(f"{package}."):
                    violations.append(f"{importer} imports {imported}. Import the name from {package}.")
        return ContractCheck(kept=not violations, metadata={"violations": violations})

    def render_broken_contract(self, check):
        for violation in check.metadata["violations"]:
            output.print_error(violation, bold=False)
