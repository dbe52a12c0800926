// A clang-tidy plugin that keeps the other checks from searching the system headers.
//
// clang-tidy 16 runs each check over all of torch, CAF and protobuf, and then discards what it has
// found there. That takes most of its time. A check can still follow our code into a library.

#include <clang-tidy/ClangTidyCheck.h>
#include <clang-tidy/ClangTidyModule.h>
#include <clang-tidy/ClangTidyModuleRegistry.h>
#include <llvm/ADT/DenseSet.h>

#include <vector>

namespace {

using namespace clang;
using ast_matchers::MatchFinder;

bool in_library(const Decl& decl) {
  return decl.getASTContext().getSourceManager().isInSystemHeader(decl.getLocation());
}

// Visits `decl`, or its members if it is a namespace or an `extern "C"` block.
void for_each_member(Decl& decl, llvm::function_ref<void(Decl&)> visit) {
  if (!isa<TranslationUnitDecl, NamespaceDecl, LinkageSpecDecl>(decl)) return visit(decl);
  for (Decl* member : cast<DeclContext>(decl).decls()) for_each_member(*member, visit);
}

// Our declarations, and the few of the libraries that bear on them, in the order of the source.
std::vector<Decl*> worth_searching(TranslationUnitDecl& unit) {
  llvm::DenseSet<DeclarationName> our_classes;
  for_each_member(unit, [&](Decl& decl) {
    auto* record = dyn_cast<CXXRecordDecl>(&decl);
    if (record && record->getIdentifier() && !in_library(decl)) {
      our_classes.insert(record->getDeclName());
    }
  });

  std::vector<Decl*> found;
  const auto add_if_it_bears_on_ours = [&](Decl& decl) {
    if (auto* record = dyn_cast<CXXRecordDecl>(&decl)) {
      // bugprone-forward-declaration-namespace compares the classes that share a name.
      if (our_classes.contains(record->getDeclName())) found.push_back(record);
    } else if (auto* pattern = dyn_cast<ClassTemplateDecl>(&decl);
               pattern && pattern->isCanonicalDecl()) {
      // The instances of our partial specialisations belong to the library's template.
      for (auto* instance : pattern->specializations()) {
        const auto* source = instance->getTemplateInstantiationPattern();
        if (source && !in_library(*source)) found.push_back(instance);
      }
    }
  };
  for (Decl* decl : unit.decls()) {
    if (in_library(*decl)) {
      for_each_member(*decl, add_if_it_bears_on_ours);
    } else {
      found.push_back(decl);
    }
  }
  return found;
}

class SkipLibraries : public tidy::ClangTidyCheck {
 public:
  using ClangTidyCheck::ClangTidyCheck;

  void registerMatchers(MatchFinder* finder) override {
    finder->addMatcher(ast_matchers::decl().bind("decl"), this);
  }

  void check(const MatchFinder::MatchResult& result) override {
    ASTContext& context = *result.Context;
    TranslationUnitDecl* unit = context.getTranslationUnitDecl();
    if (result.Nodes.getNodeAs<Decl>("decl") == unit) {
      context.setTraversalScope(worth_searching(*unit));
      narrowed_ = true;
    } else if (narrowed_) {
      // The search has copied the scope by now. Outside it, a check could find no node's parent.
      context.setTraversalScope({unit});
      narrowed_ = false;
    }
  }

 private:
  bool narrowed_ = false;
};

class Module : public tidy::ClangTidyModule {
 public:
  void addCheckFactories(tidy::ClangTidyCheckFactories& factories) override {
    factories.registerCheck<SkipLibraries>("tugline-skip-libraries");
  }
};

const tidy::ClangTidyModuleRegistry::Add<Module> registered("tugline", "Skips system headers.");

}  // namespace
